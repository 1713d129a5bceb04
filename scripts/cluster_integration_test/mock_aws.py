"""A moto server whose instances are simulated hosts: `python mock_aws.py PORT ADDRESSES_JSON`.

ADDRESSES_JSON lists the IP addresses of each instance type. The file `quota` in the working
directory limits the number of workers, and each request for workers is appended to `requests`.
"""

import json
import sys
import threading
from pathlib import Path
from typing import Any

from flask import request
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models.instances import Instance, InstanceBackend
from moto.server import ThreadedMotoServer


def main() -> None:
    port, addresses_by_type = int(sys.argv[1]), json.loads(sys.argv[2])
    addresses: dict[str, str] = {}
    original_run_instances, lock = InstanceBackend.run_instances, threading.Lock()

    def run_instances(
        backend: Any, image_id: str, count: int, *arguments: Any, **options: Any
    ) -> Any:
        # moto launches MinCount instances, and EC2 as many up to MaxCount as it can.
        count = int(request.values["MaxCount"])
        with lock:
            pool = addresses_by_type[options["instance_type"]]
            is_worker = options["instance_type"].startswith("g")
            # A terminated head stays powered off, so its address is not used again.
            used = {
                addresses[instance.id]
                for instance in backend.all_instances()
                if instance.state != "terminated" or not is_worker
            }
            if is_worker:
                with Path("requests").open("a") as file:
                    print(count, file=file)
                count = min(count, int(Path("quota").read_text()) - len(used & set(pool)))
            if count < 1:
                raise EC2ClientError(
                    "MaxSpotInstanceCountExceeded", "Max spot instance count exceeded"
                )
            reservation = original_run_instances(backend, image_id, count, *arguments, **options)
            free_addresses = (address for address in pool if address not in used)
            addresses.update((item.id, next(free_addresses)) for item in reservation.instances)
            return reservation

    InstanceBackend.run_instances = run_instances  # type: ignore[method-assign,assignment]
    for name in ("private_ip_address", "public_ip_address"):
        setattr(Instance, name, property(lambda instance: addresses.get(instance.id)))
    ThreadedMotoServer("0.0.0.0", port, verbose=False).start()
    print("listening", file=sys.stderr, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
