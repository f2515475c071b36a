"""The names, arguments and defaults of other frameworks, over the same ops."""
