site_name: quorumsgd
site_description: Train a PyTorch model across workers of which some lie, break or vanish
site_dir: build/site
use_directory_urls: false # so that the links also work when the site is opened from disk
exclude_docs: |
  *.py
  __pycache__/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme would fetch its fonts from another host
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight

extra_css:
  - site.css

# Only what GitHub renders too, so that the pages read the same in both places.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/your-own-loop.md
      - tutorials/protect-ddp.md
  - How-to guides:
      - Train from a config:
          - how-to/running.md
          - how-to/data.md
          - how-to/training.md
          - how-to/extending.md
          - how-to/language-models.md
          - how-to/gpus.md
          - how-to/using-the-model.md
      - Protect a job that you have:
          - how-to/own-loop.md
          - how-to/ddp.md
          - how-to/trainers.md
          - how-to/flower.md
      - Use several machines:
          - how-to/three-sites.md
          - how-to/deploy.md
          - how-to/slow-links.md
          - how-to/shards.md
      - Do research:
          - how-to/grids.md
          - how-to/cross-device.md
          - how-to/migration.md
  - Concepts:
      - concepts/defences.md
      - concepts/faults.md
      - concepts/security.md
      - Training methods:
          - concepts/methods.md
          - concepts/methods/local_sgd.md
          - concepts/methods/diloco.md
          - concepts/methods/sam.md
          - concepts/methods/cd_grab.md
          - concepts/methods/md_gan.md
          - concepts/methods/fegan.md
          - concepts/methods/qudio.md
      - concepts/architecture.md
      - concepts/glossary.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/api.md
      - reference/catalogue.md
      - reference/combining.md
      - reference/run-folder.md
  - Results:
      - results/results.md
      - results/benchmarks.md
  - Support: support.md
