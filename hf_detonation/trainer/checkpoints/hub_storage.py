"""Frees the room that our earlier pushes take on the Hub, which counts every large file in a repository's history.

Squashing the history would destroy the user's own commits, and frees the quota only a day or so later. So this deletes
single files, and changes no commit.
"""

from huggingface_hub import HfApi

MARK = "Pushed amid training by hf_detonation, which may delete these weights once later ones have replaced them."
"""The description of each commit whose files may go."""
LAST_CHECKPOINT = "last-checkpoint"
# A quarter of a free account's private storage. A repository that is smaller keeps its earlier models.
_SPARE_BYTES = 25 * 10**9


class HubStorage:
    """Finds and deletes the large files of one repository that only our own earlier commits hold."""

    def __init__(self, api: HfApi, repository: str, token: str | None) -> None:
        self._api, self._repository, self._token = api, repository, token
        self._large_files: dict[str, set[str]] = {}
        """The checksums in each commit that has been looked at. A commit never changes."""

    def free(self, is_full: bool = False) -> bool:
        """Deletes replaced checkpoints, and replaced models too if room is short. Tells whether any file went.

        A file stays if a branch, a tag or a pull request points to it, or if any commit but ours holds it.
        """
        stored = list(self._api.list_lfs_files(self._repository, token=self._token))
        if not is_full and sum(file.size for file in stored) <= _SPARE_BYTES:
            stored = [file for file in stored if file.filename.startswith(f"{LAST_CHECKPOINT}/")]
        if not stored:
            return False
        ours, kept = self._sort_commits()
        unneeded = {file.file_oid for file in stored}.difference(*map(self._files_in, kept))
        of_others = set(unneeded)  # such as those of an upload that is under way
        for commit in ours:
            if of_others:
                of_others -= self._files_in(commit)
        replaced = [file for file in stored if file.file_oid in unneeded - of_others]
        self._api.permanently_delete_lfs_files(self._repository, replaced, rewrite_history=False, token=self._token)
        return bool(replaced)

    def _sort_commits(self) -> tuple[list[str], set[str]]:
        """Gives our commits, with each branch's newest first, and the commits that must stay whole."""
        refs = self._api.list_repo_refs(self._repository, include_pull_requests=True, token=self._token)
        heads = [ref.target_commit for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))]
        ours, kept = [], set(heads)
        for head in dict.fromkeys(heads):
            for commit in self._api.list_repo_commits(self._repository, revision=head, token=self._token):
                if MARK in commit.message:
                    ours.append(commit.commit_id)
                else:
                    kept.add(commit.commit_id)
        return ours, kept

    def _files_in(self, commit: str) -> set[str]:
        if commit not in self._large_files:
            tree = self._api.list_repo_tree(self._repository, recursive=True, revision=commit, token=self._token)
            self._large_files[commit] = {lfs.sha256 for entry in tree if (lfs := getattr(entry, "lfs", None))}
        return self._large_files[commit]
