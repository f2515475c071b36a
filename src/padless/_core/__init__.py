"""What every op is built on: checks, dtypes, memory, late errors, routes and `define_op`."""
