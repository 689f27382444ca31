"""The matmuls of the linear layers in blocks: in fp8, under their collectives, and with gradients that can wait."""
