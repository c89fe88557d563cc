"""Matrix products: `MatmulPlan`, and the tiled kernels that other families share."""
