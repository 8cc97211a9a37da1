"""Gives a translator the stored options of one Keras layer.

A translator is a function that reads a layer's options, declares its weights and returns its
forward function. An option that it does not read is refused, unless it is known to have no effect.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deepwitness.models.keras.layer import Forward, Layer, WeightSpec

_NO_EFFECT = re.compile(
    r".*(initializer|regularizer|constraint)|name|trainable|autocast|seed|input_length"
    r"|(batch_)?input_shape|batch_shape"
)
_KERAS_MODULE = re.compile(r"(keras|keras_core|tf_keras|tensorflow(\.python)?\.keras)(\..*)?")
_ALWAYS_STORED = {
    "Activation": ("activation",),
    "BatchNormalization": ("axis", "epsilon"),
    "Concatenate": ("axis",),
    "Dense": ("units", "use_bias"),
    "ELU": ("alpha",),
    "Embedding": ("input_dim", "output_dim", "mask_zero"),
    "GaussianNoise": ("stddev",),
    "LayerNormalization": ("axis", "epsilon", "center", "scale"),
    "MultiHeadAttention": ("num_heads", "key_dim", "use_bias"),
    "Normalization": ("axis",),
    "Permute": ("dims",),
    "PReLU": ("shared_axes",),
    "ReLU": ("max_value",),
    "Rescaling": ("scale", "offset"),
    "Softmax": ("axis",),
    **dict.fromkeys(("AlphaDropout", "Dropout", "GaussianDropout"), ("rate",)),
    **dict.fromkeys(("Conv1D", "Conv2D", "Conv3D"), ("filters", "kernel_size")),
    **dict.fromkeys(("GRU", "LSTM", "SimpleRNN"), ("units",)),
    **{
        f"{family}{rank}D": (option,)
        for family, option in (
            ("AveragePooling", "pool_size"),
            ("Cropping", "cropping"),
            ("MaxPooling", "pool_size"),
            ("SpatialDropout", "rate"),
            ("UpSampling", "size"),
            ("ZeroPadding", "padding"),
        )
        for rank in (1, 2, 3)
    },
}
"""Options that every version of Keras 2 and 3 stores for these layers. `Reshape` is left out,
because an operation of Keras 3 has the same name and other options."""
_STORED_BY_VERSION: dict[int, dict[str, tuple[str, ...]]] = {
    2: {"LeakyReLU": ("alpha",)},
    3: {
        "Flatten": ("data_format",),
        "LeakyReLU": ("negative_slope",),
        **{
            f"Global{kind}Pooling{rank}D": ("data_format",)
            for kind in ("Average", "Max")
            for rank in (1, 2, 3)
        },
    },
}
"""Further options that every release of one major version of Keras stores."""


@dataclass
class Translation:
    """The state that all layers of one file share while they are translated."""

    name: str
    version: int
    backend: str | None
    translate: Callable[["LayerSpec"], Layer]
    layer_count: int = 0
    unsupported: dict[str, str] = field(default_factory=dict)
    """Maps each unsupported feature to the first layer that uses it."""
    notes: dict[str, None] = field(default_factory=dict)
    low_precision: str | None = None
    """A type coarser than float32 in which Keras computes some layer."""


class LayerSpec:
    """One layer's entry in the configuration, and the `Layer` that is being built from it."""

    def __init__(self, entry: dict[str, Any], translation: Translation, depth: int = 0) -> None:
        self.entry, self.translation, self.depth = entry, translation, depth
        self.kind = str(entry["class_name"])
        config = entry["config"]
        # Until Keras 2.2.2, the configuration of a Sequential was its list of layers.
        self.config: dict[str, Any] = {"layers": config} if isinstance(config, list) else config
        title = str(entry.get("name") or self.config.get("name") or self.kind.lower())
        self.layer = Layer(self.kind, title, bool(self.config.get("trainable", True)))
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self.config[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.config.get(key) is None else self.config[key]

    def choice(self, key: str, *supported: Any) -> Any:
        """Return an option, or refuse it if unsupported. The first value is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            self.refuse(f"{self.kind} with {key}={value!r:.40}")
            return supported[0]
        return value

    def sizes(self, key: str, rank: int, default: Any = None, least: int = 1) -> list[int]:
        """Return an option as one whole number for each of `rank` axes."""
        value = self.get(key, default)
        sizes = value if isinstance(value, list) else [value] * rank
        if len(sizes) != rank or any(type(size) is not int or size < least for size in sizes):
            raise ValueError(f"{key} of {self.layer.title!r} is {value!r:.40}")
        return sizes

    def ignore(self, *keys: str) -> None:
        """Accept options that have no effect on inference."""
        self._read.update(keys)

    def refuse(self, feature: str) -> None:
        """Record an unsupported feature. One error names them all after the last layer."""
        self.translation.unsupported.setdefault(feature, self.layer.title)

    def refuse_unread(self) -> None:
        """Refuse the unread options, except those that are off, which later versions may add."""
        for key, value in self.config.items():
            is_off = value is None or value is False
            if not (is_off or key in self._read or _NO_EFFECT.fullmatch(key)):
                self.refuse(f"{self.kind} with {key}={value!r:.40}")

    def declare_weight(
        self,
        role: str,
        shape: tuple[int | None, ...] | None,
        convert: Callable[[Tensor], Tensor] | None = None,
        *,
        trainable: bool = True,
        folder: str = "",
    ) -> None:
        """Declare the next weight, in the order in which Keras stores them."""
        self.layer.weight_specs.append(WeightSpec(role, shape, convert, trainable, folder))

    def declare_bias(self, size: int | None) -> None:
        if self.get("use_bias", True):
            self.declare_weight("bias", (size,))

    def nested(self, entry: dict[str, Any]) -> "LayerSpec":
        """Return the spec of a layer that is stored within this one's configuration."""
        return LayerSpec(entry, self.translation, self.depth + 1)

    def add_sublayer(self, nested: "LayerSpec", folder: str) -> str:
        """Translate a layer within this one, and return its name for `Layer.sublayer`."""
        return self.layer.add_sublayer(self.translation.translate(nested), folder)


Translator = Callable[[LayerSpec], Forward]


def is_built_in(entry: dict[str, Any], version: int) -> bool:
    """Return whether a class is Keras's own.

    A `.keras` file records each class's module. An `.h5` file records only its name, so there a
    custom class shows only by lacking the options that its built-in namesake always stores.
    """
    if "module" in entry:
        return bool(_KERAS_MODULE.fullmatch(str(entry["module"])))
    stored = _ALWAYS_STORED | _STORED_BY_VERSION.get(version, {})
    return all(option in entry["config"] for option in stored.get(entry["class_name"], ()))
