from lightning_synth.cli import main

main()
