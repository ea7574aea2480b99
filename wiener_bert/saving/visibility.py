"""The check behind `private=True`, which the Hub ignores for a repository that already exists."""

from huggingface_hub import HfApi


def create_checked_repo(repo_id: str, private: bool | None, token: str | bool | None) -> str:
    """Create `repo_id` if it does not exist, and return its name with the namespace.

    Raises:
        ValueError: `private` is True and the repository is public.
    """
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:
        raise ValueError(
            f"A private upload was requested, but {repo_id} already exists and is public. Nothing was uploaded. Make "
            "the repository private in its settings, or choose another name."
        )
    return repo_id
