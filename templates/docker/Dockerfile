FROM base

# APT_SOURCE is a line for sources.list that replaces those of the base template while this is built.
RUN set -e; options=; \
    if [ -n "$APT_SOURCE" ]; then \
        echo "$APT_SOURCE" >/tmp/sources.list; \
        options='-o Dir::Etc::SourceList=/tmp/sources.list -o Dir::Etc::SourceParts=-'; \
    fi; \
    apt-get $options update; \
    DEBIAN_FRONTEND=noninteractive apt-get $options install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io docker.io docker-compose; \
    apt-get clean; \
    rm -rf /var/lib/apt/lists/* /tmp/sources.list; \
    usermod --append --groups docker user

COPY --chmod=755 docker-compose /usr/local/lib/docker/cli-plugins/
