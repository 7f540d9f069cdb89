"""torchvision's detectors on a tiny backbone, with seeded weights that detect some boxes."""

import torch
from torch import nn

SIZES = {"min_size": 96, "max_size": 160}
CLASSES = 4


class Backbone(nn.Module):
    out_channels = 16

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 5, 4, 2), nn.ReLU())
        self.levels = nn.ModuleList(nn.Conv2d(16, 16, 3, 2, 1) for _ in range(2))

    def forward(self, x):
        x, features = self.stem(x), {}
        for index, level in enumerate(self.levels):
            x = features[str(index)] = level(x).relu()
        return features


def image(seed, height=80, width=100):
    """Rectangles of random colours, with a little noise."""
    rng = torch.Generator().manual_seed(seed)
    pixels = 0.4 + 0.2 * torch.rand(3, height, width, generator=rng)
    for _ in range(6):
        y, x, tall, wide = (torch.rand(4, generator=rng) * 0.6).tolist()
        rows = slice(int(y * height), int((y + tall) * height))
        columns = slice(int(x * width), int((x + wide) * width))
        pixels[:, rows, columns] += 0.8 * (torch.rand(3, 1, 1, generator=rng) - 0.5)
    return pixels.clamp(0, 1)


def _rcnn(cls, **more):
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    def pool(size):
        return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=32)

    if cls == "MaskRCNN":
        more |= {
            "mask_roi_pool": pool(6),
            "mask_head": detection.mask_rcnn.MaskRCNNHeads(16, [16], 1),
            "mask_predictor": detection.mask_rcnn.MaskRCNNPredictor(16, 16, CLASSES),
        }
    if cls == "KeypointRCNN":
        more |= {
            "keypoint_roi_pool": pool(4),
            "keypoint_head": detection.keypoint_rcnn.KeypointRCNNHeads(16, [16]),
            "keypoint_predictor": detection.keypoint_rcnn.KeypointRCNNPredictor(16, 3),
        }
    return getattr(detection, cls)(
        Backbone(),
        rpn_anchor_generator=detection.rpn.AnchorGenerator([[16], [40]], [[0.5, 1, 2]] * 2),
        rpn_pre_nms_top_n_test=200,
        rpn_post_nms_top_n_test=60,
        box_roi_pool=pool(3),
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 9, 64),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(64, CLASSES),
        box_score_thresh=0.5,
        **SIZES,
        **more,
    )


def _untrained(name):
    from torchvision.models import detection

    if name.endswith("RCNN"):
        return _rcnn(name)
    if name == "SSD":
        backbone, boxes = Backbone(), detection.ssd.DefaultBoxGenerator([[2], [2]], 0.15, 0.4)
        backbone.out_channels = [16, 16]
        return detection.ssd.SSD(backbone, boxes, (96, 96), CLASSES, score_thresh=0.5)
    ratios = [[1.0] if name == "FCOS" else [0.5, 1, 2]] * 2
    anchors = detection.rpn.AnchorGenerator([[16], [40]], ratios)
    more = {"anchor_generator": anchors, "score_thresh": 0.5, **SIZES}
    if name == "FCOS":
        more["head"] = detection.fcos.FCOSHead(16, 1, CLASSES, num_convs=0)
    return getattr(detection, name)(Backbone(), CLASSES, **more)


def detector(name):
    """Scale each layer's output to unit variance, and make most boxes background."""
    torch.manual_seed(0)
    model, seen = _untrained(name).eval(), set()

    def calibrate(path, layer, inputs):
        if path in seen or not inputs[0].numel():
            return
        seen.add(path)
        is_box, is_class = ("reg" in path and "conv" not in path) or "bbox" in path, "cls_" in path
        is_class |= "classification_head.module_list" in path
        nn.init.normal_(layer.weight)
        layer.bias.zero_()
        result = layer.forward(inputs[0]).transpose(0, 1).flatten(1)
        gain = (0.2 if is_box else 2 if is_class else 1) / result.std(1).mean()
        layer.weight *= gain
        layer.bias -= gain * result.mean(1)
        if is_class and name in ("RetinaNet", "FCOS"):
            layer.bias -= 4 if name == "RetinaNet" else 2
        elif is_class and "rpn" not in path:
            layer.bias[::CLASSES] += 3 if name == "SSD" else 1
        elif is_box and name == "FCOS":
            layer.bias += 0.8

    hooks = [
        layer.register_forward_pre_hook(lambda *args, path=path: calibrate(path, *args))
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d)
    ]
    with torch.no_grad():
        model([image(seed) for seed in range(100, 104)])
    for hook in hooks:
        hook.remove()
    for layer in model.modules():
        if hasattr(layer, "map_levels"):
            layer.scales = layer.map_levels = None  # as in a model that was just loaded
    return model
