"""A handle on a template."""

from aenv_broker.models import TemplateInfo
from aenv_client._operation import Operation
from aenv_client._session import Session
from aenv_tasks import catalog
from aenv_tasks.template_requests import TagRequest, TemplateRequest


class Template:
    """Pass it, or its name, to `Fleet.create`. Both mean whatever has that name by then."""

    def __init__(self, session: Session, info: TemplateInfo) -> None:
        self.name = info.name
        self.info = info
        """As it was when this handle was made."""
        self._session = session

    def __repr__(self) -> str:
        return f"<Template {self.name}>"

    def tag(self, name: str) -> Operation["Template"]:
        """Give it another name, which moves here from any other template."""
        request = TagRequest.checked(template=self.name, name=name)

        async def tag() -> Template:
            return Template(self._session, await self._session.ask(catalog.TAG_TEMPLATE, request))

        return self._session.run(tag())

    def delete(self) -> Operation[None]:
        """Only this name goes. Sandboxes and snapshots that were made from it carry on."""
        return delete_template(self._session, self.name)


def delete_template(session: Session, name: str) -> Operation[None]:
    request = TemplateRequest.checked(template=name)

    async def delete() -> None:
        await session.ask(catalog.DELETE_TEMPLATE, request)

    return session.run(delete())
