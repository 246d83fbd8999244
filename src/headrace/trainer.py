"""`Trainer`: Hugging Face's, for Headrace loaders. It is the one module that needs `transformers`."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from headrace.api.loader import Loader
from headrace.errors import UsageError
from headrace.storage.local import replace_file
from headrace.system.extras import need

transformers = need("transformers", "transformers", "headrace.trainer")
operations = need("accelerate.utils", "transformers", "headrace.trainer")
torch = need("torch", "transformers", "headrace.trainer")

STATE_FILE = "headrace_loader.json"


class Trainer(transformers.Trainer):  # type: ignore[name-defined,misc]
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be Headrace loaders.

    Each checkpoint holds the loader's state, so a resumed run reads nothing again. An evaluation counts each row once,
    however the rows divide among the ranks.
    """

    _is_resumed = False
    _saved_to: str | None = None
    _evaluation: "_Evaluation | None" = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        folder = self._last_whole_checkpoint() if resume_from_checkpoint is True else resume_from_checkpoint
        # Without this method, a Trainer passes over the batches that it has had, whatever the loader's place is.
        can_jump = hasattr(transformers.Trainer, "get_resumed_dataloader") and not self.args.ignore_data_skip
        self._is_resumed = bool(folder) and can_jump and (state := Path(str(folder), STATE_FILE)).exists()
        if self._is_resumed and isinstance(self.train_dataset, Loader):
            self.train_dataset.load_state_dict(json.loads(state.read_text()))
        self.add_callback(saver := _AfterSave(self._save_loader))
        try:
            return super().train(folder or resume_from_checkpoint, *arguments, **named)
        finally:
            self.remove_callback(saver)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        self._saved_to = output_dir

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        self._check_shards(loader, "train")
        return loader if transformers.trainer_utils.has_length(loader) else _Unsized(loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        is_ours = self._is_resumed and isinstance(self.train_dataset, Loader)
        return (
            dataloader
            if is_ours
            else super().get_resumed_dataloader(getattr(dataloader, "loader", dataloader), num_batches)
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        loader = self.eval_dataset if given is None else given
        return loader if isinstance(loader, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *arguments, **named)
        if self.args.batch_eval_metrics:
            raise UsageError("A Headrace loader does not tell its last batch beforehand. Leave out batch_eval_metrics.")
        self._check_shards(dataloader, "eval")
        evaluation = self._evaluation = _Evaluation(dataloader, self.accelerator)
        usual: Any = self.gather_function  # type: ignore[has-type]
        self.gather_function = evaluation.gather
        try:
            return super().evaluation_loop(evaluation, *arguments, **named)
        finally:
            self._evaluation, self.gather_function = None, usual

    def prediction_step(self, *arguments: Any, **named: Any) -> Any:
        loss, *rest = super().prediction_step(*arguments, **named)
        if self._evaluation:
            self._evaluation.awaits_loss = loss is not None
        return loss, *rest

    def _save_loader(self) -> None:
        """Add the loader's state to a checkpoint once all the ranks have written theirs, which marks it as whole."""
        if self._saved_to and isinstance(self.train_dataset, Loader):
            state = json.dumps(self.train_dataset.state_dict())
            self.accelerator.wait_for_everyone()
            if self.args.should_save and Path(self._saved_to).is_dir():
                replace_file(Path(self._saved_to, STATE_FILE), state.encode(), durable=True)

    def _last_whole_checkpoint(self) -> str | None:
        """Return the newest checkpoint, or the one before if a kill has cut the newest short."""
        steps = {}
        for file in Path(self.args.output_dir).glob("checkpoint-*/trainer_state.json"):
            with contextlib.suppress(ValueError):
                steps[file.parent] = json.loads(file.read_bytes())["global_step"]
        newest = sorted(steps, key=steps.__getitem__, reverse=True)[:2]
        return next(map(str, [each for each in newest if (each / STATE_FILE).exists()] + newest), None)

    def _check_shards(self, loader: Loader, mode: str) -> None:
        shards = loader._logical_plan.shards()
        if self.args.world_size > 1 and not (shards and all(shard.equal == (mode == "train") for shard in shards)):
            call = "shard()" if mode == "train" else 'shard(mode="eval")'
            raise UsageError(
                f"On {self.args.world_size} ranks, each row must go to one. Give the {mode} loader {call}."
            )


class _AfterSave(transformers.TrainerCallback):  # type: ignore[name-defined,misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_save(self, *_: Any, **__: Any) -> None:
        self._action()


class _Unsized:
    """A loader that keeps its own count of epochs. With no length to go by, a resumed Trainer counts them from 0."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _Evaluation:
    """One pass over a loader, in which every rank takes each step, though their batches differ in number and size."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._sizes: list[int] = []  # Of each rank's present batch.
        self.dataset = _Counted()
        self.awaits_loss = False

    def __iter__(self) -> Iterator[Any]:
        accelerator, batches, last = self._accelerator, iter(self._loader), None
        while True:
            batch = next(batches, None)
            size = 0 if batch is None else operations.find_batch_size(_tensors_of(batch))
            self._sizes = accelerator.gather(torch.tensor([size], device=accelerator.device)).tolist()
            if not any(self._sizes):
                return
            if not self.dataset.rows and not all(self._sizes):  # A rank with no rows needs something to step with.
                last = next(each for each in operations.gather_object([batch]) if each is not None)
            self.dataset.rows += sum(self._sizes)
            yield (last := last if batch is None else batch)

    def gather(self, value: Any) -> Any:
        """Return a step's results from all the ranks, with one entry for each real row."""
        # The loss is the batch's mean, and comes repeated for a batch size that may not be the loader's.
        if self.awaits_loss:
            self.awaits_loss, value = False, value[:1].repeat(max(self._sizes))
        return operations.recursively_apply(self._gathered, value)

    def _gathered(self, tensor: Any) -> Any:
        most, own = max(self._sizes), torch.atleast_1d(tensor)
        if self._accelerator.num_processes == 1:
            return own
        padded = own.new_zeros((most, *own.shape[1:]))
        padded[: len(own)] = own[:most]
        parts = self._accelerator.gather(padded).split(most)
        return torch.cat([part[:size] for part, size in zip(parts, self._sizes, strict=True)])


class _Counted:
    """What the Trainer asks for the number of rows that it has evaluated."""

    rows = 0

    def __len__(self) -> int:
        return self.rows


def _tensors_of(batch: Any) -> Any:
    return {name: each for name, each in batch.items() if torch.is_tensor(each)} if hasattr(batch, "items") else batch
