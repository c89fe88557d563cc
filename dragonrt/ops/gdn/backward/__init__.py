"""The backward pass of the gated delta rule."""
