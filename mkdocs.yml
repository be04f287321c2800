# `make docs` gathers the pages in build/manual, in the repository's own layout, so that their links hold in both.
site_name: rlplug
docs_dir: build/manual
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
extra_css: [docs/site/site.css]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: |
  /plugins/
  /experiments/
nav:
  - README.md
  - Tutorials:
      - docs/tutorials/data-and-reward.md
      - docs/tutorials/method.md
      - docs/tutorials/agent.md
      - docs/tutorials/paper.md
  - Train:
      - docs/coming-from.md
      - docs/data.md
      - docs/conversations.md
      - docs/images.md
      - docs/rewards.md
      - docs/code.md
      - docs/backends.md
      - docs/device-memory.md
      - docs/teachers.md
      - docs/environments.md
      - docs/agents.md
      - docs/resuming.md
      - docs/failing-runs.md
  - Scale up:
      - docs/scaling.md
      - docs/vllm.md
      - docs/async.md
  - Use the results:
      - docs/export.md
      - docs/viewer.md
      - docs/trackers.md
      - docs/evaluation.md
      - docs/benchmarks.md
  - Research:
      - docs/sweeps.md
      - docs/figures.md
      - docs/proving-ground.md
      - docs/plugins.md
      - docs/plugin-recipes.md
  - Reference:
      - docs/configuration.md
      - docs/methods.md
      - docs/run-folder.md
      - docs/glossary.md
      - docs/reference/components.md
      - docs/reference/api.md
      - docs/reference/commands.md
  - The project:
      - docs/performance.md
      - experiments/replications/README.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/internals/backends.md
      - docs/internals/input.md
      - docs/internals/stored-runs.md
      - docs/internals/sandbox.md
      - docs/internals/verification.md
      - CHANGELOG.md
