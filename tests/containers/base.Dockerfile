# Gives a bare Debian what deploy/Dockerfile asks of its base: `python` and `pip` on the path.
ARG DEBIAN
FROM $DEBIAN
ENV PATH=/opt/python/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
# Debian's pip takes minutes to resolve the dependencies.
RUN python3 -m venv /opt/python && pip install --no-cache-dir --upgrade pip
