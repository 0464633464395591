trainer:
  callbacks+:
    - class_path: lightning_synth.callbacks.RefreshPool
      init_args:
        policy: oldest
