#!/usr/bin/env bash
# The comparisons of docs/results.md. Run from the repository's root, with the name of one. Each can be resumed.
set -euo pipefail

arms=examples/arms
shared=(--data.pool_dir=demo/synth_pool --trainer.logger=false
    --trainer.enable_progress_bar=false --trainer.enable_model_summary=false)
scenes=(-c examples/miniature_detection.yaml --data.root=demo/scenes)
boots=(-c examples/miniature_classification.yaml --data.root=demo/boots)
flips=(--data.train_transform=torchvision.transforms.v2.RandomHorizontalFlip)
compare() { python -m lightning_synth compare --seeds=5 "$@" "${shared[@]}" --out="demo/results/$name"; }
write_dataset() { [ -d "demo/$2" ] || python -c "from lightning_synth import miniature; miniature.$1('demo/$2', seed=1)"; }

name=${1:?Pass one of: paste, rare, cards ROOT, cells ROOT, detection, supply, classification, blood_cells ROOT}
pasting=(-c examples/miniature_paste.yaml --data.seed=1)
case $name in
paste)
    write_dataset write_scenes scenes
    compare "${scenes[@]}" "${pasting[@]}" --steps=1800 --arms classic paste ours+paste
    ;;
rare)
    [ -d demo/rare ] || python benchmarks/rare_classes.py write demo/rare
    compare "${scenes[@]}" "${pasting[@]}" --data.root=demo/rare --steps=1800 --arms classic ours+paste
    python benchmarks/rare_classes.py score "demo/results/$name"
    ;;
cards)
    compare -c examples/playing_cards.yaml "${pasting[@]}" --data.root="${2:?Pass the root directory}" --arms classic paste
    ;;
cells)
    compare -c examples/miniature_blood_cells.yaml "${pasting[@]}" --data.root="${2:?Pass the root directory}" --data.expansion=1 \
        --steps=600 --arms classic paste
    ;;
detection)
    write_dataset write_scenes scenes
    compare "${scenes[@]}" "${flips[@]}" --redraw --arms real controlnet ours $arms/{fast,turbo}.yaml
    ;;
supply)
    write_dataset write_scenes scenes
    compare "${scenes[@]}" "${flips[@]}" --arms ours $arms/expansion_{2,5}.yaml $arms/refresh_{oldest,hardest}.yaml
    ;;
classification)
    write_dataset write_classes boots
    compare "${boots[@]}" --steps=1008 --redraw \
        --arms real classic datadream $arms/{preservation,marginalization}_only.yaml ours $arms/{fast,turbo}.yaml
    ;;
blood_cells)
    cells=(-c examples/miniature_blood_cells.yaml "${flips[@]}" --data.root="${2:?Pass the root directory of BCCD}")
    out=demo/results/$name
    [ -f "$out/pytorch_lora_weights.safetensors" ] || python -m lightning_synth adapt "${cells[@]}" --out="$out" \
        --lora.max_steps=300 --lora.images_per_step=4 --lora.learning_rate=0.005 --lora.warmup_steps=20 \
        --lora.gradient_checkpointing=false
    [ -f "$out/detector.ckpt" ] || python -m lightning_synth fit "${cells[@]}" "${shared[@]}" --data.expansion=1 \
        --trainer.default_root_dir="$out" --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.dirpath="$out" \
        --trainer.callbacks.filename=detector
    python benchmarks/adaptation.py "${cells[@]}" "${shared[@]}" --adapter="$out"
    compare "${cells[@]}" --data.generator.adapter="$out" --data.generator.detector="$out/detector.ckpt" \
        --arms real controlnet ours
    ;;
*)
    echo "There is no comparison $name." >&2
    exit 2
    ;;
esac
