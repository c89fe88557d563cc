"""What a server needs around the gated delta rule: decoding, convolution and gates."""
