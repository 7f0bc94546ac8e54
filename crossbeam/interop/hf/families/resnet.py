"""ResNet v1.5. Within its stages, crossbeam's modules have transformers' names."""

from crossbeam.interop.hf.family import Family

FAMILY = Family(
    name="resnet",
    kind="resnet",
    class_prefix="ResNet",
    field_keys={
        "width": ("embedding_size", 64),
        "channels": ("hidden_sizes", (256, 512, 1024, 2048)),
        "depths": ("depths", (3, 4, 6, 3)),
        "block": ("layer_type", "bottleneck"),
    },
    fixed_fields={"heads": 1},
    required_keys={
        "hidden_act": "relu",
        "num_channels": 3,
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
    body_prefix="resnet",
    modules={"stem": "embedder.embedder", "encoder": "encoder", "classifier": "^classifier.1"},
)
