# Pass this after one of the miniature's detection configs, to paste real and generated objects.
data:
  init_args:
    paste:
      class_path: lightning_synth.miniature.paste
      init_args:
        new_objects: 100
