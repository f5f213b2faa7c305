"""An agent as a Celery task. However often the task is delivered, it is one run with one budget.

    export CELERY_BROKER_URL=redis://localhost:6379/0
    celery -A celery_tasks worker
    python -c "import celery_tasks; celery_tasks.brief.delay('Northwind')"

Workers on several machines need one ledger: set RUNCAP_STORE to a PostgreSQL URL on each.
"""

from pathlib import Path

from celery import Celery

import runcap

app = Celery("briefs")


def search_crm(company: str) -> str:
    """Find what the CRM says about a company."""
    return f"{company} has been a customer since 2019, and renews in March."


def save(result: runcap.Result) -> None:
    # A crash can repeat this, so it overwrites rather than appends.
    Path(f"brief-{result.id}.txt").write_text(result.text, encoding="utf-8")


agent = runcap.Agent(
    "claude-opus-5-5",
    tools=[search_crm],
    name="briefs",
    budget=runcap.Budget(usd=1, seconds=600),
    commit=save,
)


# With late acknowledgement, the broker delivers a task again if its worker dies or seems to.
@app.task(bind=True, acks_late=True, reject_on_worker_lost=True, max_retries=100)
def brief(self, company: str) -> dict[str, str]:
    try:
        # The task's id is the same in every delivery, so the second one finds the first one's run.
        result = agent.run(f"Write a brief on {company}.", key=self.request.id)
    except runcap.AlreadyRunning as running:
        # The first worker lives. Look again later, in case it does not finish.
        raise self.retry(exc=running, countdown=min(2**self.request.retries, 30)) from None
    if result.reason == "store":
        raise self.retry(countdown=30)
    # Any other end is final: a retry would only get this same result, at no cost.
    return {"run": result.id, "status": result.status, "reason": result.reason, "usd": str(result.usd)}
