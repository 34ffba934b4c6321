# Untested. EKS on Amazon Linux uses the standard folders, and the default affinity already avoids Fargate.
# On Bottlerocket, also set seLinuxOptions.type=super_t.
tested: false
