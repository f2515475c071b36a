"""Models over variable-length sequences, with nothing spent on padding."""
