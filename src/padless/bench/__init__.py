"""padless beside its peers: `python -m padless.bench`. Nothing here is a public API."""
