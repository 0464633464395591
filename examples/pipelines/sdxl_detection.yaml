# SDXL regenerates each image, and a detector checks the result.
# The weights' license is CreativeML Open RAIL++-M, which allows commercial use and lists forbidden uses.
seed_everything: 0
trainer:
  max_epochs: 6
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: fasterrcnn_resnet50_fpn
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/coco
    generator:
      class_path: Checked
      init_args:
        generator:
          class_path: PipelineGenerator
          init_args:
            model: stabilityai/stable-diffusion-xl-base-1.0
            prompt: "{caption}"
            strength: 0.5 # Higher than the default, since the labels are verified.
            num_inference_steps: 30
