"""What `submit` and `apply` share."""

from orchestrator.client.errors import RefusedError
from orchestrator.model.job import Submission, Submitted
lazy from orchestrator.client.client import Client


def submit_or_collect_refusals(client: Client, submission: Submission) -> Submitted:
    """Like `Client.submit`, but a submission whose variants are all refused returns them too."""
    try:
        return client.submit(submission)
    except RefusedError as error:
        return Submitted(refused=error.refused)
