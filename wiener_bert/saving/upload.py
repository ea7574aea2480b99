"""Upload a model in one commit that also deletes the stale files of the previous model."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from .card_merging import is_user_text_missing, merge_cards, read_card
from .manifest import MANIFEST_FILE, read_manifest
from .names import (
    ADAPTER_FILES,
    DETECTOR_FILES,
    ONNX_FILES,
    POOLING_FILES,
    REFERENCE_FILE,
    REPORT_FILES,
    WEIGHT_FILES,
    filter_names,
    select_model_files,
    select_processor_files,
)
from .redaction import redact_file
from .visibility import create_checked_repo

logger = logging.getLogger(__name__)


@contextmanager
def wrap_upload_errors(repo_id: str) -> Iterator[None]:
    """Re-raise errors of the Hub client and its HTTP library as an OSError that names the cause."""
    try:
        yield
    except Exception as error:
        if type(error) is ValueError:  # A validation error, such as invalid card metadata.
            raise
        # The client reports an outage during a download as a file that its cache lacks.
        origin = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        cause = f"{type(origin).__name__}: {origin}"
        if isinstance(origin, HfHubHTTPError):
            status = origin.response.status_code
            refused = "the token was refused. Run `hf auth login` with one that can write there"
            cause = f"HTTP {status}, {refused if status in (401, 403) else origin.server_message or 'no reason given'}"
        raise OSError(f"The upload to {repo_id} failed ({cause}). Nothing local was lost.") from error


def create_repo(repo_id: str, private: bool | None, token: str | bool | None) -> str:
    """Call `create_checked_repo`, and raise an OSError if the Hub is unreachable or rejects the request."""
    with wrap_upload_errors(repo_id):
        return create_checked_repo(repo_id, private, token)


def _find_stale_files(remote: set[str], manifest_files: set[str], new: set[str]) -> set[str]:
    """Return the `remote` files that the upload of `new` deletes. `manifest_files` is the repository's manifest."""
    if "config.json" not in new or not filter_names(new, WEIGHT_FILES):
        return set()  # An adapter, an export or a config is added to the existing model.
    previous = select_model_files(remote) | filter_names(remote, DETECTOR_FILES + ADAPTER_FILES)
    previous |= filter_names(manifest_files, REPORT_FILES + ONNX_FILES)
    # A model and its tokenizer are often pushed one after the other.
    if select_processor_files(new):
        previous |= select_processor_files(remote)
    if MANIFEST_FILE in new:  # Only `push_directory` uploads a manifest.
        previous |= manifest_files | set(POOLING_FILES)
    return (previous & remote) - new


def upload_files(
    files: dict[str, Path],
    repo_id: str,
    generated_card: str = "",
    *,
    replace_directory: str | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
) -> CommitInfo:
    """Upload files in one commit, without the local paths that PEFT and Trainer write.

    Args:
        files: The local files by their names in the repository. README.md is merged with the repository's card.
        repo_id: The result of `create_repo`, which checks the visibility.
        generated_card: The new card. If it is empty, the README.md in `files` is used.
        replace_directory: A directory in the repository whose files are deleted unless they are in `files`.
        token: The Hub token.
        revision: The branch, which is created if it does not exist.
        create_pr: Whether to open a pull request.
        commit_message: The commit's summary.
        commit_description: The commit's description.

    Raises:
        ValueError: A card has invalid metadata.
        OSError: The upload failed.
    """
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as temporary_directory, wrap_upload_errors(repo_id):
        if revision and not api.revision_exists(repo_id, revision):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        # A file counts as missing only if this listing omits it, so a failed download aborts the upload.
        head = api.model_info(repo_id, revision=revision)
        remote = {file.rfilename for file in head.siblings or []}
        fetched = {
            name: Path(api.hf_hub_download(repo_id, name, revision=head.sha, cache_dir=temporary_directory))
            for name in remote & {"README.md", MANIFEST_FILE}
        }
        manifest_files = set(read_manifest(fetched[MANIFEST_FILE])) if MANIFEST_FILE in fetched else set()
        stale = _find_stale_files(remote, manifest_files, set(files))
        if replace_directory:
            stale |= {name for name in remote if name.startswith(f"{replace_directory}/")} - set(files)
        contents = {name: redact_file(file) for name, file in files.items() if name != "README.md"}
        local_card, remote_card = read_card(files.get("README.md")), read_card(fetched.get("README.md"))
        card = generated_card or local_card
        if card and (card := merge_cards(card, remote_card, local_card)) != remote_card:
            contents["README.md"] = card.encode()
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        commit = api.create_commit(
            repo_id,
            [*additions, *(CommitOperationDelete(name) for name in sorted(stale))],
            commit_message=commit_message or "Upload model",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
            parent_commit=head.sha,  # The Hub refuses the commit if someone has edited the card meanwhile.
        )
    if card and is_user_text_missing(remote_card, card):
        logger.warning(
            "The local README.md replaced text in the card of %s. It remains in commit %s.", repo_id, head.sha
        )
    if card and is_user_text_missing(local_card, card):
        logger.warning(
            "%s has a hand-written card, so the text added to the local README.md was not uploaded.", repo_id
        )
    if REFERENCE_FILE in stale:
        logger.warning(
            "The training rows were removed from %s, but its earlier commits still contain them. To erase those, "
            "call `huggingface_hub.super_squash_history`, or delete the repository.",
            repo_id,
        )
    return commit
