<?xml version="1.0" encoding="UTF-8"?>
<!-- Resolves Aiven's plugin, with its store in a directory, for the test of switching from it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tiercel</groupId>
  <artifactId>tiercel-aiven-jars</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>io.aiven</groupId>
      <artifactId>tiered-storage-for-apache-kafka-core</artifactId>
      <version>1.0.0</version>
    </dependency>
    <dependency>
      <groupId>io.aiven</groupId>
      <artifactId>tiered-storage-for-apache-kafka-storage-filesystem</artifactId>
      <version>1.0.0</version>
    </dependency>
  </dependencies>

  <build>
    <defaultGoal>dependency:copy-dependencies</defaultGoal>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <configuration>
          <outputDirectory>${project.basedir}/../target/aiven/libs</outputDirectory>
          <!-- The broker brings these. -->
          <excludeGroupIds>org.apache.kafka,org.slf4j</excludeGroupIds>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
