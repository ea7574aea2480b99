"""Checksums of safetensors files, whose format detects truncation but not corrupted tensor data.

The checksum is stored in the file's own metadata. It therefore follows every copy and upload, and cannot become stale:
a later save by any other code writes new metadata, without a checksum.
"""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

CHECKSUM_KEY = "wiener_crc32"
CHECKSUM_CHUNK_BYTES = 2**20
# A safetensors file is the size of its header, the JSON header, and the tensor data.
HEADER_SIZE_BYTES = 8


def _read_tensor_header(stream: BinaryIO) -> bytes:
    return stream.read(int.from_bytes(stream.read(HEADER_SIZE_BYTES), "little"))


def _compute_data_checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb") as stream:
        _read_tensor_header(stream)
        while chunk := stream.read(CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _read_tensor_metadata(file: Path) -> dict[str, str]:
    with safe_open(file, "numpy") as tensors:
        return tensors.metadata() or {}


def record_checksum(file: Path) -> None:
    """Add the CRC-32 of the tensor data to the metadata of the safetensors `file`, unless it has one."""
    if CHECKSUM_KEY in (metadata := _read_tensor_metadata(file)):
        return
    metadata = dict(sorted(metadata.items())) | {CHECKSUM_KEY: _compute_data_checksum(file)}
    copy_path = file.with_name(f"{file.name}.partial")
    with file.open("rb") as source, copy_path.open("wb") as target:
        header = json.dumps(json.loads(_read_tensor_header(source)) | {"__metadata__": metadata}).encode()
        header += b" " * (-len(header) % 8)  # Memory-mapped tensors must stay aligned.
        target.write(len(header).to_bytes(HEADER_SIZE_BYTES, "little") + header)
        shutil.copyfileobj(source, target, CHECKSUM_CHUNK_BYTES)
    copy_path.replace(file)


def verify_checksums(name: str | os.PathLike[str], **hub_options: Any) -> None:
    """Verify the tensor files of a saved model or detector. Files without a checksum are skipped.

    Args:
        name: A directory, or a Hub repository whose downloaded files are verified without network access.
        **hub_options: The arguments of `from_pretrained`. Only `subfolder`, `revision` and `cache_dir` are used.

    Raises:
        ValueError: A file does not match its checksum.
    """
    directory = Path(name).parent if Path(name).is_file() else Path(name)
    if not directory.is_dir():
        cache_options: dict[str, Any] = {option: hub_options.get(option) for option in ("revision", "cache_dir")}
        try:
            # An empty `allow_patterns` accepts a snapshot with only some of the repository's files.
            directory = Path(snapshot_download(str(name), allow_patterns=[], local_files_only=True, **cache_options))
        except LocalEntryNotFoundError:
            return  # The base model of an adapter may have been loaded at another revision.
    directory /= hub_options.get("subfolder") or ""
    # sentence-transformers saves its modules in subdirectories such as 2_Dense.
    for file in sorted([*directory.glob("*.safetensors"), *directory.glob("[0-9]_*/model.safetensors")]):
        try:
            expected = _read_tensor_metadata(file).get(CHECKSUM_KEY)
        except (SafetensorError, OSError):
            continue  # If the model needs this file, its loader reports the error.
        if expected and expected != (actual := _compute_data_checksum(file)):
            raise ValueError(
                f"{file} is corrupted: its checksum is {actual}, but {expected} was recorded when it was saved. "
                "Restore it from a copy, or download it again with `force_download=True`."
            )
