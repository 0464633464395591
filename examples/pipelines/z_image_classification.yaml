# Z-Image Turbo generates each class from its name. The weights' license is Apache 2.0.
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
        model: Tongyi-MAI/Z-Image-Turbo
        prompt: A photo of a {classname}, a kind of {descriptor}.
        num_inference_steps: 8
        guidance_scale: 0
