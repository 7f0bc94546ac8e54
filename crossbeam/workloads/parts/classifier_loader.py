"""Loads a pretrained classifier, whose last layer is reused only if it has the same meaning."""

from crossbeam.config import Config
from crossbeam.interop.hf.pretrained_loader import HfPretrainedLoader, InputImporter
from crossbeam.workloads.parts.classification_task import ClassificationTask


class ClassifierLoader(HfPretrainedLoader):
    """Reinitializes the last layer of `init_from` if the classes or the label scale differ."""

    def __init__(
        self,
        config: Config,
        hf_task: str,
        family_kind: str,
        input_importer: InputImporter,
        classification_task: ClassificationTask,
    ) -> None:
        super().__init__(config, classification_task.assets, hf_task, family_kind, input_importer)
        self._classification_task = classification_task

    def should_restore_param(self, path: str) -> bool:
        return self._classification_task.should_restore_param(path)
