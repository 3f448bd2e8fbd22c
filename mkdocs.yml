site_name: admjax
site_description: Decision making under uncertainty in JAX
use_directory_urls: false # so that the site can be read from disk

theme:
  name: material
  font: false
  palette: { primary: blue grey, accent: deep orange }
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
extra_css: [assets/site.css]

exclude_docs: _hooks/
hooks: [docs/_hooks/reference.py, docs/_hooks/gallery.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_hooks/docstrings.py]
            docstring_section_style: list
            # Options arrive as **keywords, and their types are given in words.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]
            line_length: 88
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# docs/_hooks/reference.py adds the API reference.
nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - Problems: problems.md
      - Simulation: simulation.md
      - Conventions: conventions.md
      - The book's chapters: book.md
      - Moving from other libraries: migrating.md
  - MDPs:
      - models.md
      - data.md
      - solvers.md
      - time.md
      - risk.md
      - fleet.md
      - approximation.md
      - planning.md
      - policy-search.md
      - training.md
      - control.md
      - validation.md
  - Learning:
      - bandits.md
      - learning.md
      - markov.md
      - imitation.md
  - POMDPs:
      - pomdp-models.md
      - filters.md
      - fitting.md
      - pomdps.md
      - controllers.md
      - belief-planning.md
  - Games:
      - games.md
      - teams.md
  - Networks: networks.md
  - Workbench:
      - command-line.md
      - experiments.md
      - plots.md
      - files.md
      - saving.md
      - interop.md
      - gpu.md
      - devices.md
      - transformations.md
      - precision.md
      - performance.md
      - Limits: limits.md
      - development.md
