site_name: padless
site_description: Fast PyTorch models over variable-length sequences
site_dir: build/site
strict: true

# It adds README.md and CONTRIBUTING.md, and lists every page of docs/ in the README's order.
hooks: [scripts/mkdocs_hooks.py]

theme: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
