FROM base

COPY requirements.txt /usr/local/share/hibernal-interpreter/requirements.txt
COPY hibernal_interpreter /usr/local/lib/python3.11/dist-packages/hibernal_interpreter

# Compiling every module would take most of the build. The start command compiles those that it loads.
RUN pip install --no-cache-dir --no-compile --root-user-action ignore --only-binary :all: --no-deps \
        -r /usr/local/share/hibernal-interpreter/requirements.txt \
    && chown -R user:user /usr/local

USER user
WORKDIR /home/user
