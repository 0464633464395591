# FLUX.2 klein edits each image, and a detector checks the result.
# The 4B weights' license is Apache 2.0. The 9B ones are for non-commercial use only.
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
            model: black-forest-labs/FLUX.2-klein-4B
            prompt: Show this scene on another day, in other light. Keep {objects} exactly in place, and add nothing.
            num_inference_steps: 4
            guidance_scale: 1
