# Qwen-Image-Edit edits each image, and a detector checks the result. The weights' license is Apache 2.0.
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
            model: Qwen/Qwen-Image-Edit
            prompt: Change the background. Keep {objects} exactly in place, and add nothing.
            negative_prompt: " " # Without a negative prompt, guidance is disabled.
            num_inference_steps: 50
            arguments:
              true_cfg_scale: 4
            offload: model # The transformer alone needs 40 GB. On a smaller GPU, use `sequential`.
