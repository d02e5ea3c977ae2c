from minisweagent.models.test_models import DeterministicModel

from aenv_client import Fleet


class CancellingModel(DeterministicModel):
    """While it thinks about the task "lost", an operator cancels every job."""

    def query(self, messages, **options):
        if "\nlost\n" in messages[-1]["content"]:
            with Fleet.connect() as fleet:
                for job in fleet.jobs().get():
                    fleet.cancel_job(job.id).get()
        return super().query(messages, **options)
