"""`qmtl push`."""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token

from qmtl import console
from qmtl.encoders.hub import FOLDER
from qmtl.encoders.pinning import shareable
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.report.card import save_with_card
from qmtl.saving.format import CARD, SavedModel, locate


def push_command(arguments: list[str]) -> None:
    description = "Upload a model and its card to a Hugging Face repository, and print its address."
    parser = argparse.ArgumentParser("qmtl push", description=description)
    parser.add_argument("model", help="a released model's name, or a model or run folder")
    parser.add_argument("repository", help="such as your-name/chats; it is created if it does not exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as staging:
        _stage(options.model, Path(staging))
        print(_upload(Path(staging), options.repository, options.public))


def _stage(model: str, staging: Path) -> None:
    """The model is saved anew, so that nothing else in its folder goes with it, and no local path."""
    saved, card = SavedModel.read(model), locate(model) / CARD
    save_with_card(saved, staging)
    encoders = shareable(saved.spec.encoders)
    if card.is_file() and encoders == saved.spec.encoders:  # the user may have added to it
        (staging / CARD).write_bytes(card.read_bytes())
    for encoder in (getattr(encoders, name) for name in ENCODED if name in saved.spec.widths):
        if (encoder.revision or "").startswith(FOLDER):
            console.say(f"The {encoder.modality} encoder is the folder {encoder.name}, which is not uploaded")


def _upload(folder: Path, repository: str, public: bool) -> str:
    if get_token() is None:
        raise UserError("log in to Hugging Face first: run `hf auth login`, or set HF_TOKEN")
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        # An existing repository keeps the visibility that it has.
        if (private := hub.model_info(address.repo_id).private) and public:
            raise UserError(f"{address.repo_id} is private: make it public in its settings, or leave out --public")
        if not private and not public:
            raise UserError(f"{address.repo_id} is public: add --public to let anyone see this model")
        additions = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        hub.create_commit(address.repo_id, additions, commit_message="Upload a qmtl model")
    except UserError:
        raise
    except Exception as error:  # the client passes on its HTTP library's own kinds
        raise UserError(f"cannot push to {repository}: {' '.join(str(error).split())}") from error
    return str(address)
