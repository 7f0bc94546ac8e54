"""The `data` section of a config."""

from dataclasses import dataclass

from crossbeam.config.metadata import Section, declare_field, hyperparameter_field, mutable_field


@dataclass
class Data(Section):
    """The training and evaluation data, and how examples are built from it."""

    train: str = mutable_field("")
    """The training files, directories and globs, separated by commas. A resume compares their
    content, not their paths."""

    eval: str = mutable_field("")
    """The evaluation files, directories and globs, separated by commas. `news=A,code=B` names
    several sets."""

    eval_tokens: float = mutable_field(0.0, upper_bound=1e18)
    """The maximum number of tokens scored in each evaluation set. 0 means all."""

    store: str = mutable_field("")
    """The directory where `crossbeam prepare` stores tokens. Empty means beside the data."""

    holdout: float = mutable_field(0.05, upper_bound=1)
    """The fraction of the training data that is held out for evaluation. 0 disables it."""

    weights: tuple[float, ...] = hyperparameter_field(())
    """The sampling weight of each entry of `data.train`, for a mixture."""

    curriculum: tuple[tuple[int, tuple[float, ...]], ...] = hyperparameter_field(())
    """(step, weights) pairs that replace `data.weights` from each step on."""

    seq_len: int = declare_field(256, minimum=1)
    """The maximum number of tokens in an example."""

    tokenizer: str = declare_field("bytes")
    """The tokenizer: `bytes`, a hub name, a directory or a tokenizer.json file."""

    text: str = declare_field("text")
    """The column that holds the text, or several columns separated by commas."""

    label: str = declare_field("")
    """The column that holds the label, or the response to a prompt."""

    ignored_columns: str = mutable_field("")
    """Columns to ignore although they look like loss weights, masks or token labels."""

    chat_template: str = declare_field("")
    """A Jinja file that replaces the tokenizer's chat template."""

    document_mask: bool = declare_field(False)
    """Whether attention is masked between the documents that are packed into one row."""

    header: bool = declare_field(False)
    """Whether a file whose columns are selected by number starts with a header row."""

    positive: str = mutable_field("")
    """The class whose F1 is reported as `eval/f1`. Empty means the class named 1, true, yes or
    positive."""

    task: str = declare_field("auto", choices=("auto", "classes", "regression"))
    """Whether labels are classes or regression targets. `auto` infers it from their values."""

    workers: int = mutable_field(1, upper_bound=1025)
    """The number of threads that build batches. 0 means one for each core, up to 16."""

    image_size: int = declare_field(224, minimum=1, upper_bound=4097)
    """The side of the square image that the model receives, in pixels."""

    crop: float = hyperparameter_field(0.0, upper_bound=1)
    """The minimum fraction of an image that a random crop keeps. 0 disables cropping."""

    shift: float = hyperparameter_field(0.0, upper_bound=1)
    """The maximum random translation of an image, as a fraction of its side."""

    flip: str = hyperparameter_field("none", choices=("none", "sideways", "all"))
    """The axes along which an image or volume is randomly mirrored. `sideways` is left-right
    only."""

    mixup: float = hyperparameter_field(0.0)
    """The alpha of mixup's beta distribution. 0 disables mixup."""

    label_smoothing: float = hyperparameter_field(0.0, upper_bound=1)
    """The fraction of the target probability that is spread over all classes."""

    patch: tuple[int, ...] = declare_field(())
    """The size of a volume's training patch, in voxels: left-right, back-front, foot-head."""

    spacing: tuple[float, ...] = declare_field(())
    """The voxel size that volumes are resampled to. Empty means the data set's median."""

    intensity: tuple[float, ...] = declare_field(())
    """Voxel normalization: the low and high clipping values, then the mean and standard deviation.
    Empty uses each volume's statistics."""

    foreground: float = declare_field(0.4)
    """The fraction of training patches that are positioned over a labelled voxel."""

    overlap: float = declare_field(0.5, upper_bound=1)
    """The fraction by which neighbouring sliding windows over a volume overlap."""
