apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.hibernal.dev
spec:
  group: hibernal.dev
  scope: Namespaced
  names: {kind: Sandbox, plural: sandboxes, singular: sandbox}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Id, type: string, jsonPath: .status.id}
        - {name: Node, type: string, jsonPath: .status.node, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Hibernal sandbox, which has the resource's name.
          type: object
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 63}
            spec:
              type: object
              default: {}
              x-kubernetes-validations:
                - rule: "!has(self.state) || !has(self.idle)"
                  message: a sandbox with a wanted state does not sleep when idle
              properties:
                state:
                  description: >-
                    The sandbox is kept running, or asleep at least this deeply. Without one, it sleeps when it is idle
                    and wakes on access.
                  type: string
                  enum: [Running, Frozen, Hibernated, Stopped, Archived]
                template:
                  description: A template or a snapshot.
                  type: string
                  default: base
                  x-kubernetes-validations: &fixed
                    - {rule: self == oldSelf, message: it counts only when the sandbox is made}
                cpus: {type: integer, minimum: 1, maximum: 65536}
                memory: {type: string, description: Such as 2Gi.}
                disk: {type: string, description: Such as 20Gi.}
                idle: {type: string, description: 'Such as 10min, or "off". Without one it stays as it is, which is off once there has been a state.'}
                env: &pairs
                  type: object
                  default: {}
                  additionalProperties: {type: string}
                  x-kubernetes-validations: *fixed
                metadata: *pairs
            status:
              type: object
              properties:
                id: {type: string}
                state: {type: string}
                node: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
