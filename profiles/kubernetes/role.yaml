# The rights that Snakemake needs, for a service account called crosstrain: docs/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata: {name: crosstrain}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: crosstrain}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: crosstrain}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crosstrain}
subjects:
  - {kind: ServiceAccount, name: crosstrain}
