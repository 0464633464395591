# FLUX.2 klein generates new objects to paste. Pass this after a detection config: -c run.yaml -c this file.
# The 4B weights' license is Apache 2.0.
data:
  init_args:
    paste:
      class_path: Paste
      init_args:
        new_objects: 100
        generator:
          class_path: PipelineGenerator
          init_args:
            model: black-forest-labs/FLUX.2-klein-4B
            prompt: A photo of one whole {classname} on a plain background.
            num_inference_steps: 4
            guidance_scale: 1
            resolution: 512
