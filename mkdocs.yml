site_name: admjax
site_description: Decision making under uncertainty in JAX
use_directory_urls: false # so that the site can be read from disk

theme:
  name: material
  font: false
  palette: { primary: blue grey, accent: deep orange }
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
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
  - Learn:
      - Home: index.md
      - tutorial.md
      - fleet.md
  - Do a job:
      - Build a model: [models.md, data.md, time.md, pomdp-models.md]
      - Solve an MDP: [solvers.md, risk.md, approximation.md, planning.md, control.md]
      - Judge a policy: [simulation.md, validation.md, plots.md]
      - Learn from experience:
          [bandits.md, learning.md, policy-search.md, training.md, imitation.md, markov.md]
      - Handle a hidden state: [filters.md, fitting.md, pomdps.md, controllers.md, belief-planning.md]
      - Model players or variables: [games.md, teams.md, networks.md]
      - Run at scale: [experiments.md, saving.md, interop.md, transformations.md, gpu.md, devices.md]
  - Look up: [problems.md, command-line.md, files.md, book.md, migrating.md]
  - Understand: [conventions.md, precision.md, performance.md, development.md]
