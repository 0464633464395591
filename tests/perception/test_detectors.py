import pytest
import torch
from perception.inputs import IMAGE, create_loader
from random_models import create_bert_tokenizer, save_detr

from lightning_synth import SynthError
from lightning_synth.perception import detect_objects, load_detector, segment_image
from lightning_synth.perception.open_set import create_prompts


def classify_query(names, **scores):
    """Return the class name and score of a query with the token `scores` of each name. Separators score 0.99."""
    (prompt,) = create_prompts(create_bert_tokenizer(["red", "blue", "car", "hot", "dog", "cat"]), 256, names)
    tokens = [0.99, *(score for name in names for score in [*scores[name], 0.99]), 0.99]
    label, score, _ = prompt.classify_queries(torch.tensor(tokens))
    return names[label], round(float(score), 2)


def test_class_score_is_maximum_token_score():
    assert classify_query(["cat", "hot_dog"], cat=[0.3], hot_dog=[0.05, 0.5]) == ("hot_dog", 0.5)


def test_token_shared_by_class_names_does_not_decide_label():
    cars = {"cat": [0.58], "red_car": [0.05, 0.6], "blue_car": [0.5, 0.55]}
    assert classify_query(list(cars), **cars) == ("blue_car", 0.6)
    assert classify_query(["hot_dog", "dog"], hot_dog=[0.1, 0.72], dog=[0.7]) == ("dog", 0.72)
    assert classify_query(["hot_dog", "dog"], hot_dog=[0.6, 0.6], dog=[0.5]) == ("hot_dog", 0.6)


def test_duplicate_suppression_keeps_highest_name_score():
    output = {"boxes": [[0, 0, 40, 40]] * 2, "labels": [0, 1], "scores": [0.6, 0.55]}
    output["name_scores"] = torch.tensor([0.3, 0.5])
    assert detect_objects(lambda *_: [output], [IMAGE], ["red car", "blue car"], 0.35)[0].labels.tolist() == [1]


def test_custom_callables_receive_pil_images_and_smaller_batches_after_out_of_memory():
    def limit_batch_size(items):
        if len(items) > 2:
            raise torch.OutOfMemoryError
        return items

    def detector(images, names):
        return [{"boxes": [image.getbbox()], "labels": [0], "scores": [1]} for image in limit_batch_size(images)]

    def segmenter(image, boxes):
        return torch.ones(len(limit_batch_size(boxes)), image.height, image.width)

    sizes = [(width, 20) for width in range(10, 15)]
    results = detect_objects(detector, torch.ones(5, 3, 8, 8), ["cat"], 0.35, sizes)
    assert [detections.boxes.tolist() for detections in results] == [[[0, 0, *size]] for size in sizes]
    assert segment_image(segmenter, torch.ones(3, 6, 8), torch.ones(5, 4)).shape == (5, 6, 8)


def test_out_of_memory_on_single_image_propagates():
    def detector(images, names):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        detect_objects(detector, [IMAGE] * 3, ["cat"], 0.35)


def test_closed_set_detector_maps_labels_by_name(tmp_path):
    detector = load_detector(save_detr(tmp_path, ["cat", "traffic light", "dog"]), create_loader())
    assert detector([IMAGE], ["dog", "bus", "Traffic_Light"])[0]["labels"].tolist() == [2] * 6
    assert detector([IMAGE], ["dog", "bus"])[0]["labels"].tolist() == []


def test_detections_are_thresholded_clipped_and_deduplicated():
    boxes = [[-5, 0, 40, 40], [1, 1, 41, 41], [50, 10, 99, 50], [0, 45, 9, 55], [95, 0, 99, 9]]
    output = {"boxes": boxes, "labels": ["car", "truck", "truck", "car", "car"], "scores": [0.9, 0.8, 0.7, 0.1, 0.9]}
    (detections,) = detect_objects(lambda images, names: [output], [IMAGE], ["car", "truck"], 0.35)
    assert detections.boxes.tolist() == [[0, 0, 40, 40], [50, 10, 90, 50]]
    assert detections.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    "output",
    [
        None,
        [],
        [{"boxes": [[0, 0, 9, 9]], "labels": [0]}],
        [{"boxes": [[0, 0, 9, 9]], "labels": [2], "scores": [1]}],
        [{"boxes": [[0, 0, 9, 9]], "labels": ["bus"], "scores": [1]}],
        [{"boxes": [[0, 0, 9]], "labels": [0], "scores": [1]}],
    ],
)
def test_invalid_detector_output_raises_with_expected_format(output):
    with pytest.raises(SynthError, match="one dict per image"):
        detect_objects(lambda images, names: output, [IMAGE], ["car", "truck"], 0.35)
