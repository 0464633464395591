# Stable Diffusion 3.5 generates each class from its name. Accept its terms on the Hub, and run `hf auth login`.
# The weights' license is the Stability AI Community License: commercial use is free under US$1M of yearly revenue.
seed_everything: 0
trainer:
  max_epochs: 40
model:
  class_path: lightning_synth.tasks.ClassificationTask
data:
  class_path: lightning_synth.BOBFewShotDataModule
  init_args:
    root: data/pets
    descriptor: pet
    shots: 5
    generator:
      class_path: PipelineGenerator
      init_args:
        model: stabilityai/stable-diffusion-3.5-medium
        prompt: A photo of a {classname}, a kind of {descriptor}.
        num_inference_steps: 40
        guidance_scale: 4.5
        offload: model
