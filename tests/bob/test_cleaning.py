import pytest

from lightning_synth.bob.captions import clean_phrase, compile_name_pattern, remove_leading_preposition, remove_subject
from lightning_synth.text import normalize_class_name

CLASS_PATTERN = compile_name_pattern(
    ["Granny-Smith", "001.Black_footed_Albatross", "737-500", "Watermelon", "A", "C++ (new)"]
)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (" Clear blue sky.", "clear blue sky"),
        ("The background is a snowy tarmac. There is a hangar.", "snowy tarmac"),
        ('**Background:** "open water"', "open water"),
        ("In the background there are wooden crates", "wooden crates"),
        ("The aircraft is parked at the gate", "parked at the gate"),
        ("A blurry green background", "blurry green"),
        ("A bin of WATERMELONS", "bin"),
        ("granny smith apples on a shelf", "apples on a shelf"),
        ("An albatross gliding over a sea", "gliding over a sea"),
        ("a 737 500 on the runway", "on the runway"),
        ("lying flat on a long shelf in the corner of a shop", "lying flat on a long shelf"),
        ("Watermelon.", ""),
        (" The image shows a close-up view of a bunch of lemons, which are a type of", "bunch of lemons"),
        (" The image shows a display of various types of lemons and limes, which are", "lemons and limes"),
        ("perched on a thin branch, facing left", "perched on a thin branch, facing left"),
        ("standing on one leg and facing left", "standing on one leg and facing left"),
        ("The bird is perched on a thin branch, facing towards the left side", "perched on a thin branch"),
        ("resting on a shelf, facing", "resting on a shelf"),
        ("forward facing", "forward facing"),
        ("The bird is seen from the side", "seen from the side"),
        ("A runway and trees are visible in the background", "runway and trees"),
        ("Snowy hills can be seen behind it.", "snowy hills"),
        ("In the background, a hangar is clearly visible.", "hangar"),
        ("Tall reeds are in the background", "tall reeds"),
        ("There are trees visible in the background", "trees"),
        (" Apples are a type of fruit that are red in color.", ""),
    ],
)
def test_output_is_reduced_to_short_phrase_without_class_names(output, expected):
    assert clean_phrase(output, "001.Black_footed_Albatross", CLASS_PATTERN) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [("001.Black_footed_Albatross", "Black footed Albatross"), ("737-500", "737-500"), ("3.5_inch", "3.5 inch")],
)
def test_directory_names_are_converted_to_words(name, words):
    assert normalize_class_name(name) == words


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("The bird is perched on a thin branch, facing left.", "perched on a thin branch, facing left"),
        ("A bird in flight", "in flight"),
        ("The bird's background is a blue sky.", "blue sky"),
        ("Birdhouse and trees", "birdhouse and trees"),
    ],
)
def test_leading_descriptor_is_removed(output, expected):
    assert clean_phrase(remove_subject(output, "bird"), "Anjou", CLASS_PATTERN) == expected


def test_leading_preposition_is_removed():
    assert (
        remove_leading_preposition(clean_phrase(" The fruit is in a plastic container.", "Anjou", CLASS_PATTERN))
        == "plastic container"
    )
