"""BOB's `check` argument."""

from support import list_pool_images, load_first_epoch

from lightning_synth import BOB, BOBFewShotDataModule, ClassCheck, miniature
from lightning_synth.generation import Filter
from lightning_synth.mixing import NewObjects


class RejectFirstSample(Filter):
    sample_count = 0

    def recipe(self):
        return {}

    def judge(self, samples):
        first, self.sample_count = self.sample_count, self.sample_count + len(samples)
        return ["first sample" if index == 0 else None for index in range(first, self.sample_count)]


def test_check_filters_stored_images_and_replaces_only_rejected_ones(boots):
    def count_synthetic(check):
        bob = miniature.bob(lora=None, num_inference_steps=1, resolution=8, check=check)
        settings = {"synthetic_ratio": None, "image_size": 8, "return_origin": True}
        return sum(
            is_synthetic
            for _, is_synthetic, _ in load_first_epoch(BOBFewShotDataModule(boots, bob, images_per_class=1, **settings))
        )

    assert count_synthetic(False) == len(unchecked := set(list_pool_images())) == 6
    assert count_synthetic(RejectFirstSample()) == 6
    assert len(set(list_pool_images()) - unchecked) == 1


def test_class_check_is_default_except_for_miniature_and_new_objects():
    bob = BOB(device="cpu")
    assert [(type(check), check.device) for check in bob.filters()] == [(ClassCheck, "cpu")]
    assert not miniature.bob().filters()
    assert not NewObjects(bob).filters()
