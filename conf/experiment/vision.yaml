# SmolVLM learns to name the colour that a picture lacks, in minutes on a CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs:
    do_image_splitting: false
task: colors
trainer:
  steps: 8
  prompts_per_step: 8
  lr: 2.0e-5
  eval_every: 8
