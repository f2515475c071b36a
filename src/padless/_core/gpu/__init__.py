"""What the Triton back ends share. Only an op's `_triton` module imports this, and so Triton."""
