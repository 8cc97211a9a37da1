"""The classes of COCO and Pascal VOC, in the orders in which detectors have them."""

import re

from deepwitness.data.label_names import class_key

UNUSED = "N/A"
_COCO = """
    N/A person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant N/A
    stop_sign parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe N/A
    backpack umbrella N/A N/A handbag tie suitcase frisbee skis snowboard sports_ball kite
    baseball_bat baseball_glove skateboard surfboard tennis_racket bottle N/A wine_glass cup fork
    knife spoon bowl banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair
    couch potted_plant bed N/A dining_table N/A N/A toilet N/A tv laptop mouse remote keyboard
    cell_phone microwave oven toaster sink refrigerator N/A book clock vase scissors teddy_bear
    hair_drier toothbrush
"""
_VOC = """
    aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor
"""
COCO_BY_ID = [name.replace("_", " ") for name in _COCO.split()]
"""DETR and torchvision have an output for each id up to 90, although COCO uses only 80."""
COCO_IDS = [number for number, name in enumerate(COCO_BY_ID) if name != UNUSED]
COCO = [COCO_BY_ID[number] for number in COCO_IDS]
VOC = _VOC.split()

BACKGROUND = "background"
ORDERS = {
    "COCO's 80 classes": COCO,
    "COCO's ids": COCO_BY_ID,
    "COCO's ids from 1": COCO_BY_ID[1:],
    "COCO's ids and then the background": [*COCO_BY_ID, BACKGROUND],
    "the background and then COCO's 80 classes": [BACKGROUND, *COCO],
    "COCO's 80 classes and then the background": [*COCO, BACKGROUND],
    "Pascal VOC's 20 classes": VOC,
    "the background and then Pascal VOC's 20 classes": [BACKGROUND, *VOC],
    "Pascal VOC's 20 classes and then the background": [*VOC, BACKGROUND],
}
"""The names of a public model's outputs, by the words with which a note describes them."""

_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
    "doughnut": "donut",
    **dict.fromkeys(["bg", "unlabeled", "unlabelled", "void", "noobject", "na"], BACKGROUND),
}
"""Darknet's list of COCO's classes, which many YOLO models come with, uses Pascal VOC's words."""


def object_key(name: str) -> str:
    """Return what two names of one object have in common, such as `tv` and `TV/monitor`."""
    letters = re.sub(r"[\s/_-]", "", class_key(name))
    return _SYNONYMS.get(letters, letters)
