AWSTemplateFormatVersion: "2010-09-09"
Description: The security group, the head's IAM role and the results bucket for cluster.yaml. Deploy once; see docs/cluster.md.

Parameters:
  SshFrom:
    Type: String
    Description: Your public IP address in CIDR notation, such as 203.0.113.7/32
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
    ConstraintDescription: must be an address such as 203.0.113.7/32, or a network no wider than /16
  ClusterName:
    Type: String
    Default: fewshot
    Description: cluster_name in cluster.yaml
  DataBucket:
    Type: String
    Default: ""
    Description: An optional S3 bucket of shards that the head may read
    AllowedPattern: '[a-z0-9.-]*'

Conditions:
  HasDataBucket: {"Fn::Not": [{"Fn::Equals": [{Ref: DataBucket}, ""]}]}

# Changing a logical ID or GroupDescription replaces the resource in stacks that are deployed.
Resources:
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one address, and anything between the nodes of the cluster
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      IpProtocol: "-1"

  # The role lacks iam:PassRole, so the instances that it launches have no AWS access.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: DescribeInstances
                Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes"]
                Resource: "*"
              - Sid: ResolveImageId
                Effect: Allow
                Action: ssm:GetParameters
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*"}
              - Sid: LaunchClusterWorkers
                Effect: Allow
                Action: ec2:RunInstances
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": {Ref: ClusterName}}}
              - Sid: LaunchInClusterSecurityGroup
                Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/${Firewall.GroupId}"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:image/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:key-pair/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:network-interface/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:spot-instances-request/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:volume/*"
              - Sid: TagInstancesOnLaunch
                Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Sid: ManageClusterInstances
                Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": {Ref: ClusterName}}}
              - Sid: ListResults
                Effect: Allow
                Action: s3:ListBucket
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Results}"}
              - Sid: ReadAndWriteResults
                Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Results}/${ClusterName}/*"}
              - Sid: CreateSpotServiceLinkedRole
                Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  # Deleting the stack keeps the bucket.
  Results:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      LifecycleConfiguration:
        Rules: [{Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}]

  ReadData:
    Type: AWS::IAM::Policy
    Condition: HasDataBucket
    Properties:
      PolicyName: read-data
      Roles: [{Ref: HeadRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:GetObject", "s3:ListBucket"]
            Resource:
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${DataBucket}"
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${DataBucket}/*"

  Head:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [{Ref: HeadRole}]

Outputs:
  SecurityGroup:
    Description: security_group in cluster.yaml
    Value: {"Fn::GetAtt": [Firewall, GroupId]}
  HeadProfile:
    Description: head_profile in cluster.yaml
    Value: {Ref: Head}
  ResultsBucket:
    Description: results_bucket in cluster.yaml
    Value: {Ref: Results}
