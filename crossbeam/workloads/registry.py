"""The names of the built-in workloads, and the selection of a config's workload class."""

import pkgutil
from collections.abc import Mapping

from crossbeam.config import Config, usage
from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET
from crossbeam.errors import InputError, suggest_name
from crossbeam.workload import Workload

# From the name that configs and stored runs use to "module:class", which is imported on first use.
BUILT_IN_WORKLOADS = {
    "lm": "lm:LanguageModelWorkload",
    "lm_dpo": "lm_dpo:DpoWorkload",
    "lm_grpo": "lm_grpo:GrpoWorkload",
    "bert_pretrain": "bert_pretrain:BertPretrainingWorkload",
    "bert_classify": "bert_classify:BertClassificationWorkload",
    "bert_choice": "bert_choice:BertMultipleChoiceWorkload",
    "vit": "image_classification:VitWorkload",
    "resnet": "image_classification:ResNetWorkload",
    "unet3d": "unet3d:SegmentationWorkload",
    "synthesis": "synthesis:Synthesis",
}
WORKLOADS_WITH_GENERATED_DATA = ("synthesis",)  # These need no `data.train`.


def select_workload_class(config: Config, assets: Mapping[str, bytes]) -> type[Workload]:
    """Returns the class that `config.workload` is, or that it names.

    A name is only looked up in `BUILT_IN_WORKLOADS`, so a stored config can't execute code.

    The name "lm" stands for one of three classes, depending on the training data:

    - `ChatSftWorkload` for conversations. `resolve_workload` detects these when a run starts, and
      records their columns in `assets`, so that the choice needs no data later.
    - `SftWorkload` for prompts and responses, if `data.label` or `data.text` names a second column.
    - `LanguageModelWorkload` for plain text.

    Raises:
        InputError: If `config.workload` is neither a built-in name nor a subclass of `Workload`.
    """
    workload = config.workload
    if isinstance(workload, type) and issubclass(workload, Workload):
        return workload
    if not isinstance(workload, str):
        raise InputError(
            f"workload must be a name or a subclass of crossbeam.Workload, not {workload!r}"
        )
    if workload not in BUILT_IN_WORKLOADS:
        suggestion = suggest_name(workload, BUILT_IN_WORKLOADS)
        raise InputError(f"there is no workload {workload!r}; {suggestion}")
    variant = usage.get_workload_name(config, is_chat=CHAT_COLUMNS_ASSET in assets)
    if variant == usage.LM_CHATS:
        class_path = "lm_chat:ChatSftWorkload"
    elif variant == usage.LM_RESPONSES:
        class_path = "lm_sft:SftWorkload"
    else:
        class_path = BUILT_IN_WORKLOADS[workload]
    return pkgutil.resolve_name(f"crossbeam.workloads.{class_path}")


def create_workload(config: Config, assets: Mapping[str, bytes]) -> Workload:
    """Returns the workload of a config that is already resolved, such as a stored run's."""
    return select_workload_class(config, assets)(config, assets)
