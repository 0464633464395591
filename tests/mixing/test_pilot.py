import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from shapes import Bright, ByColor, Discs, create_disc_paste, write_shapes
from support import Noise, create_noise_data, fit, list_pool_images, load_first_epoch

from lightning_synth import BOBFewShotDataModule, NewObjects, Paste, Sample, SynthError
from lightning_synth.callbacks import RefreshPool
from lightning_synth.cli import main


class Rejecting(Noise):
    def generate_sample(self, request):
        return Sample(super().generate_sample(request).image, rejected="flagged")


class Copying(Noise):
    def generate_sample(self, request):
        return Sample(request.source.record.load())


def test_pilot_images_stay_in_the_pool_and_the_estimate_matches_the_run(scenes):
    data = create_noise_data(scenes, expansion=4)
    pilot = data.pilot(epochs=4, callbacks=[RefreshPool(0.5)])
    (estimate,) = pilot.estimates
    assert estimate.images == len(list_pool_images()) == 20
    assert Image.open(pilot.picture).width > 64
    assert pilot.projected_seconds > pilot.seconds_per_image * estimate.images_left > 0
    assert pilot.peak_memory_bytes > 0
    assert "Nothing checks their labels" in str(pilot)
    assert "at 130 s each" in str(replace(estimate, seconds_per_image=130.4))

    fit(data, max_epochs=4, callbacks=[RefreshPool(0.5)])
    assert len(data.generator.seeds) == len(list_pool_images()) == 20 + estimate.images_left
    assert pilot.projected_bytes == pytest.approx(sum(file.stat().st_size for file in list_pool_images()), rel=0.01)
    assert "nothing was timed" in str(data.pilot())
    assert len(data.generator.seeds) == 20 + estimate.images_left


def test_estimate_includes_new_object_refreshes_regardless_of_max_variants(tmp_path):
    data = create_noise_data(write_shapes(tmp_path / "shapes"), expansion=1, paste=create_disc_paste(3))
    (estimate,) = data.pilot(2, epochs=2, callbacks=[RefreshPool(1, max_variants=2)]).estimates
    fit(data, max_epochs=2, callbacks=[RefreshPool(1, max_variants=2)])
    assert estimate.images + estimate.images_left == len(list_pool_images()) == 18


def test_online_pilot_stores_nothing_and_counts_every_epoch(scenes):
    (estimate,) = create_noise_data(scenes, mode="online").pilot(epochs=10).estimates
    assert (estimate.images + estimate.images_left, estimate.disk_bytes, list_pool_images()) == (240, 0, [])


def test_pilot_names_the_copied_class_with_a_hint(scenes):
    names = create_noise_data(scenes).class_names

    class CheckedNoise(Noise):
        def generate_sample(self, request):
            states = ["copied" if label == copied_label else "confirmed" for label in request.source.record.labels]
            return Sample(
                super().generate_sample(request).image, {"objects": states, "copy_causes": ["unseen"] * len(states)}
            )

    copied_label = int(create_noise_data(scenes).splits["train"][0].labels[0])
    pilot = create_noise_data(scenes, CheckedNoise()).pilot()
    classes = {row.name: row for row in pilot.estimates[0].classes}
    copied_class = classes.pop(names[copied_label])
    assert (copied_class.copied, copied_class.confirmed, "class_prompts" in copied_class.remedy) == (1, 0, True)
    assert {(row.confirmed, row.cause) for row in classes.values()} == {(1, None)}
    assert copied_class.cause in str(pilot)
    assert f"For {copied_class.name}: {copied_class.remedy}." in str(pilot)


def test_rejections_are_reported_for_each_class_and_add_to_the_cost(boots):
    data = BOBFewShotDataModule(boots, Noise(), images_per_class=10, keep=lambda sample: sample.labels[0] % 2 == 0)
    (estimate,) = data.pilot(2 * data.num_classes).estimates
    assert [row.rejected for row in estimate.classes] == [label % 2 for label in range(data.num_classes)]
    assert estimate.images + estimate.images_left == 20 * data.num_classes
    assert str(estimate).count(estimate.classes[1].remedy) == 1


def test_pilot_reports_a_generator_that_always_fails(scenes):
    (estimate,) = create_noise_data(scenes, Rejecting()).pilot().estimates
    assert {(row.rejected, row.cause) for row in estimate.classes} == {(1, "flagged")}
    assert "All were rejected" in str(estimate)
    assert not list(Path("synth_pool").glob("*/samples"))


def test_command_reads_the_run_length_and_callbacks(scenes, capsys):
    data = {"root": str(scenes), "expansion": 3, "batch_size": 6, "generator": {"class_path": "support.Noise"}}
    trainer = {"max_steps": 18, "devices": 1, "callbacks": [{"class_path": "RefreshPool"}]}
    config = {"trainer": trainer, "data": {"class_path": "SyntheticCocoDataModule", "init_args": data}}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    main(["pilot", "-c", "run.yaml", "--json"])
    (estimate,) = json.loads(capsys.readouterr().out)["estimates"]
    assert estimate["images"] + estimate["images_left"] == 24 + 2 * 6
    main(["pilot", "-c", "run.yaml", "--images=4", "--trainer.callbacks+=LogSamples"])
    assert "12 more to generate" in capsys.readouterr().out


def test_long_fill_logs_its_estimate_and_generates_nothing_twice(scenes, caplog):
    data = create_noise_data(scenes, expansion=11)
    with caplog.at_level(logging.INFO, "lightning.pytorch.synth"):
        logging.getLogger("lightning.pytorch.synth").addHandler(caplog.handler)
        load_first_epoch(data)
        logging.getLogger("lightning.pytorch.synth").removeHandler(caplog.handler)
    assert "The other 80 need about" in caplog.text
    assert (len(data.generator.seeds), data.generator.loads) == (120, 1)


@pytest.mark.parametrize(("generator", "message"), [(Rejecting(), "flagged"), (Copying(seconds=0.02), "near-copies")])
def test_long_fill_of_unusable_images_raises_after_its_pilot(scenes, generator, message):
    with pytest.raises(SynthError, match=message):
        create_noise_data(scenes, generator, expansion=400).generate()
    assert len(generator.seeds) <= 60


def test_copy_warning_counts_objects_and_is_issued_early(scenes):
    class CopyingObjects(Noise):
        def generate_sample(self, request):
            notes = {"objects": ["copied"] * len(request.source.record.boxes), "copied_share": 0.07}
            return Sample(super().generate_sample(request).image, notes)

    generator = CopyingObjects()
    with pytest.raises(UserWarning, match="100% of the new images' objects"), warnings.catch_warnings(action="error"):
        create_noise_data(scenes, generator, expansion=8).generate()
    assert len(generator.seeds) == 16


def test_pilot_times_missing_refreshes_when_the_first_epoch_is_stored(scenes):
    data, run_options = create_noise_data(scenes), {"epochs": 4, "callbacks": [RefreshPool(1)]}
    data.generate(variants=3)
    pilot = data.pilot(**run_options)
    assert (pilot.estimates[0].images, pilot.estimates[0].images_left) == (20, 12 * 5 - 20)
    assert pilot.seconds_per_image > 0
    data.generate(variants=8)
    assert data.pilot(**run_options).estimates[0].images_left == 0


def test_pilot_generates_the_replacements_that_a_stricter_keep_needs(scenes):
    create_noise_data(scenes).generate()
    (estimate,) = (
        create_noise_data(scenes, keep=lambda sample: sample.image.getpixel((0, 0))[0] < 128).pilot().estimates
    )
    assert estimate.images == len(list_pool_images()) - 24 > 0


def test_read_only_pilot_generates_nothing_and_reports_all_missing_samples(scenes):
    create_noise_data(scenes).generate()
    (estimate,) = create_noise_data(scenes, mode="read_only").pilot(epochs=9, callbacks=[RefreshPool()]).estimates
    assert (estimate.images, estimate.images_left, bool(estimate.classes)) == (0, 0, True)
    with pytest.raises(SynthError, match="lacks 36 samples"):
        create_noise_data(scenes, mode="read_only", expansion=6).pilot()


def test_pilot_calls_review_even_for_a_small_run(scenes):
    class WarningNoise(Noise):
        def review(self, sources):
            warnings.warn(f"The detector sees nothing in {len(sources)} images", stacklevel=1)

    with pytest.warns(UserWarning, match="sees nothing in 12 images"):
        create_noise_data(scenes, WarningNoise()).pilot()


def test_pilot_times_real_object_masks_without_showing_them(tmp_path):
    pilot = create_noise_data(
        write_shapes(tmp_path / "shapes", masks=False), expansion=1, paste=Paste(segmenter=Bright())
    ).pilot()
    assert pilot.estimates[0].images
    assert pilot.picture is None
    assert "Nothing checks" not in str(pilot)


def test_pilot_suggests_another_segmenter_for_bad_masks(tmp_path):
    def segment_one_pixel(image, boxes):
        masks = torch.zeros(len(boxes), image.height, image.width)
        masks[:, image.height // 2, image.width // 2] = 1
        return masks

    paste = Paste(2, NewObjects(Discs(), ByColor(), segment_one_pixel))
    assert "another `segmenter`" in str(
        create_noise_data(write_shapes(tmp_path / "shapes"), expansion=1, paste=paste).pilot()
    )
