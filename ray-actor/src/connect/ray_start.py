"""Ray's command line, without the dashboard process.

Ray starts that process even when the dashboard and usage reporting are off, and it then asks the
clouds' metadata addresses where it runs.
"""

from ray._private.node import Node
from ray.scripts.scripts import main


def start_nothing(*_args: object, **_options: object) -> None:
    """Stands in for the method that starts the dashboard process."""


Node.start_api_server = start_nothing
main()
