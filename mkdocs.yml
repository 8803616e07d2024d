# `make docs` builds the manual into build/site. The build needs no network, and the pages load nothing from other hosts.
site_name: jagline
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open straight from the disk
exclude_docs: |
  /site/*.py
  __pycache__/
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]
theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN, so Pygments colours the code at build time
  navigation_depth: 2
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: "#"}
  - admonition
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/docs]  # where the hooks lay the four folders out as the package `jagline`
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/site/exports.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - install.md
  - Tutorials:
      - tutorial-table.md
      - tutorial-log.md
      - notebooks.md
  - Guides to data:
      - formats.md
      - tables.md
      - features.md
      - transforms.md
      - tasks.md
      - insight.md
  - Guides to models:
      - quality.md
      - models.md
      - tuning.md
      - explain.md
      - retrieval.md
      - ranking.md
      - extending.md
  - Guides to production:
      - serving.md
      - shop.md
      - retraining.md
      - streams.md
      - reliability.md
      - scaling.md
      - clusters.md
  - Coming from elsewhere:
      - persia.md
      - pcvr.md
  - Reference:
      - glossary.md
      - commands.md
      - api.md
      - config.md
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
